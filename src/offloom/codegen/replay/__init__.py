"""The generated code that repeats a launch without Python."""
