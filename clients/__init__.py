"""What lives in a job: the shim, the start-up hook and the Python API."""
