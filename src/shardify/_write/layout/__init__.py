"""The step between the encode and the write pass, which one process takes alone.

`part` has its outline. `encoded` collects what the encode pass measured, `stored_order` sorts that
on disk with the help of `scattering`, and `tar_cuts` divides the positions into tars.
"""
