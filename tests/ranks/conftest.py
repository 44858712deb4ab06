from ranks.launch import job_server as job_server
