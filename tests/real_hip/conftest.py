def pytest_ignore_collect(collection_path, config):
    """These need a GPU. Without one, test_machine.py runs them."""
    has_gpu = (config.getoption("--device") or "").startswith(("hip", "cuda"))
    return (collection_path.name == "test_launches.py" and not has_gpu) or None
