"""NVIDIA Dynamo: the hashes with which its router chooses a worker."""
