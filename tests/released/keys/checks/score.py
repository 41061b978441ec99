def evaluate(program):
    return {"score": 1}
