"""From a bufferized program to machine code that Python can call. Only this folder knows LLVM."""
