"""What runs beside a backend: references, the judge, blame and the whole-model check."""
