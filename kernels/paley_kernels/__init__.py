"""One set of operations on three back ends. `backend.Backend` lists them and `reference` defines their values."""
