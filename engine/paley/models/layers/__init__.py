"""The mixers and feed-forwards that families share. Each is a description that loads into a function of a step."""
