def run(*a):
    raise NotImplementedError
