"""Telling the failures of a GPU apart. Only torch's own allocator has an exception class of its own."""

import re

# cuBLAS and cuDNN allocate outside torch's pool, and also report no memory as a handle that did not initialise.
_NO_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED|CU(BLAS|DNN)_STATUS_NOT_INITIALIZED")
_FROM_CUDA = re.compile(r"CUDA (driver )?error|CU(BLAS|DNN)_STATUS_|Triton Error \[CUDA\]")


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether the same work may succeed in smaller pieces."""
    if type(error).__name__ == "OutOfMemoryError":  # By name, so that asking does not import torch.
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def spoils_the_process(error: BaseException) -> bool:
    """Tell whether CUDA may now fail every later call in this process, as it does after an illegal access."""
    return isinstance(error, RuntimeError) and bool(_FROM_CUDA.search(str(error))) and not is_out_of_memory(error)
