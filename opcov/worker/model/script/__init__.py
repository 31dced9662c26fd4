"""A script as the subject of the model check: run again and again, on the CPU and on the backend.

`placement` puts its tensors where a port would. `observations` keeps what is compared, and
`gradients` keeps a training loop on both sides in step. `subject` joins them for one run, and
`check` decides with as few runs as it can, since each takes as long as the script.
"""
