"""The generated stubs of the wire contract. `make protos` remakes them from protos/."""
