"""What NVML says of the cards, and the driver's own limits."""
