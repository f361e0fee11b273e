"""Broker-owned memory for the Python API.

buffer   what the user holds, and its exports
heap     a job's buffers in this process: which slab each goes in, and when a slab is given back
slab     the free ranges of one slab, and the work that must finish before each is used again
shared   this process's uses of buffers that several jobs share
contexts which job pays for a context that buffers have made
account  this process's credit on one GPU
link     the connection to the broker, and its resumption
driver   every call to CUDA
"""
