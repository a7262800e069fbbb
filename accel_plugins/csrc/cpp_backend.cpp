// The bridge for torch 2.8 to 2.13.

#include "cpp_backend.h"

PYBIND11_MODULE(cpp_backend, module) { bind_cpp_backend(module); }
