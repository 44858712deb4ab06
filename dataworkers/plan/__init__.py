"""Which items make which job, from any position: order, sharding and resume. No threads."""
