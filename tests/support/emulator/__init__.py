"""Runs the unchanged CUDA sources on the CPU. Nothing here imports a framework."""

from tests.support.emulator.launch import EMULATED_H100, Access, Buffer, KernelFault, launch

__all__ = ["EMULATED_H100", "Access", "Buffer", "KernelFault", "launch"]
