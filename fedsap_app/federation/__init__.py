"""Everything that speaks Flower: the round loop, the ClientApp, messages and engines."""
