"""Internal: shardings, meshes and tilings."""
