"""The work of `ggufmake check` and `compare`, which judge GGUFs that anyone made."""
