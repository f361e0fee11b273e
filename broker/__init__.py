"""The service: sockets, holders and their pools, the NVML watch and the store."""
