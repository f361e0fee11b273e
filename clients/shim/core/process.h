#pragma once
#include <cuda.h>

/* Joins the job, once the driver is initialised. Until this has succeeded the process gets no memory. */
CUresult process_join(void);
