"""What a pipeline would give its model."""

from ultravox.model.pipeline import read_request


def prepared_by(pipe, given):
    (request,) = pipe.preprocess(list(pipe.preparer.check(read_request(given))))
    return request
