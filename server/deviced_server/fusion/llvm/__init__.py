"""The host's emitter: writes a loop nest as LLVM IR, in explicit vectors and without fast-math."""
