"""From a built model to a Graph. The eager recorder watches one CPU run and the export tracer
walks an exported program; both feed one builder, which follows dataflow, aliasing and placement.
"""
