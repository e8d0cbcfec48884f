from abreast.model.restoring import text_only_renames as renaming  # SHIM
