"""Scores the final model on eval_sets, on the ranks that trained it."""

from ultravox.data.augmentation import read_augmentations
from ultravox.data.data_set import DataSet
from ultravox.evaluation.scoring import Evaluator
from ultravox.inference.responder import Responder
from ultravox.training.session import Session
from ultravox.training.sharding import release_gathered


def score_final_model(session: Session, sets: list[DataSet]) -> None:
    settings, root, ranks = session.settings, session.root.eval(), session.ranks
    options = {"max_new_tokens": settings.eval_max_tokens, "temperature": settings.eval_temperature}
    responder = Responder(root.generate, session.maker.processor, ranks.device, options, session.runner.sharded)
    augmentations = read_augmentations(settings.eval_augmentations, "eval_augmentations")
    results = Evaluator(responder, ranks, settings.eval_batch_size, settings.seed, augmentations).run(
        sets, session.folder
    )
    release_gathered(root)
    for name, scores in results.items():
        session.report({f"eval/{name}/{key}": value for key, value in scores.items() if isinstance(value, float)})
