from ..fidelity.conftest import in_empty_folder, records  # noqa: F401
