"""From targets to traces."""
