"""What all verbs share: reading options, writing help, and reporting mistakes."""
