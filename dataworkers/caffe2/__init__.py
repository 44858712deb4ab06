"""Caffe2's input side: change `caffe2.python` to `dataworkers.caffe2` in a program's imports."""
