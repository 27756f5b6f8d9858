"""Networks, their frontends, and the model directory."""
