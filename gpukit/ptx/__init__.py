"""PTX as data (`ir`), from text (`parser`), to text (`printer`), and from Python (`builder`)."""
