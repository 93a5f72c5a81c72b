"""Drawing. These modules take plain arrays, and import matplotlib only when called."""
