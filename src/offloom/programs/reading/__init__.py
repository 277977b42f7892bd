"""The device code in programs that GCC or Clang built, read without running them."""
