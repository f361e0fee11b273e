# Prometheus alert rules. The first expects the scrape job to be called gpuquota.
groups:
  - name: gpuquota
    rules:
      - alert: GpuquotaBrokerDown
        expr: up{job="gpuquota"} == 0
        for: 2m
        annotations:
          summary: "No broker answers on {{ $labels.instance }}. Running jobs stay capped; new ones cannot start."
      - alert: GpuquotaGpuUnreadable
        # An admin has chosen those two modes.
        expr: gpuquota_gpu_readable == 0 unless on (instance, UUID) gpuquota_gpu_trait{trait=~"mig|prohibited"}
        for: 2m
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} cannot be read, and admits nobody."
      - alert: GpuquotaBrokerWarning
        expr: gpuquota_warnings > 0
        for: 10m
        annotations:
          summary: "The broker on {{ $labels.instance }} has a fault. See gpuquota status."
      - alert: GpuquotaParkingOff
        expr: gpuquota_gpu_parking_off == 1
        annotations:
          summary: "Parking has failed on GPU {{ $labels.gpu }} of {{ $labels.instance }}, and is off. See gpuquota status."
      - alert: GpuquotaUnmanagedMemory
        expr: gpuquota_gpu_unmanaged_bytes / gpuquota_gpu_total_bytes > 0.25
        for: 15m
        annotations:
          summary: "Processes with no limit hold over a quarter of GPU {{ $labels.gpu }} of {{ $labels.instance }}."
      - alert: GpuquotaIdleWhileOthersWait
        expr: gpuquota_idle_seconds > 3600 and on (instance) gpuquota_longest_wait_seconds > 1800
        annotations:
          summary: "A job of {{ $labels.user }} has been idle for an hour while others wait."
