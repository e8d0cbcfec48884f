"""Loads the compiled `driver.cpp`. Import it before torch, which looks for its backends only once."""

import ctypes
import os

ctypes.CDLL(os.environ["SIMULATED_CUDA_DRIVER"])
