"""The primitives that contain tapes: loops, branches, checkpoints and custom rules, and their reverse."""
