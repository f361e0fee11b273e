"""A simulated GPU: driver, NVML and a stand-in runtime."""
