"""The source of `dashboards/` and `alerts/`. Run `python -m mixin` after any change here."""
