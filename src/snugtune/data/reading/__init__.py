"""From the files that people have to records. `source.open_source` is the way in."""
