/* What a Python in this process believes of its GPUs. It reads a copy of the environment, not the process's. */
#pragma once

/* Has os.environ follow a placement, once Python next runs. Takes no lock of Python's. */
void python_view_update_soon(void);

/* For nvmlInit. torch.cuda.device_count() avoids CUDA, and so would count cards that the job will not see.
 * If that is the caller, this places the job and corrects the count. */
void python_view_before_nvml(void);
