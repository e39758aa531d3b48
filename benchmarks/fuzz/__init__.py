"""Feed malformed input to each parser, which may reject it but must not crash, hang or lose text."""
