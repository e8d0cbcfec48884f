"""SimPO (Meng et al., 2024), a method that abreast lacks, built from public names alone.

It needs no reference model. An answer's reward is its mean log-prob, and the chosen one should lead by `gamma`.
"""

from dataclasses import dataclass

import reviews
from torch.nn.functional import logsigmoid

from abreast.extend import Algorithm, Loss, PreferenceConfig, PreferenceTrainer, Update, option
from abreast.ranks import Mean


@dataclass(repr=False)
class SimPOConfig(PreferenceConfig):
    beta: float = option(2.0, "Scales the rewards.")
    gamma: float = option(0.5, "The margin by which the chosen answer's reward should lead.")

    needs_reference = False


@dataclass
class SimPO(Algorithm):
    beta: float
    gamma: float

    def step(self, pairs, context):
        # Every rank is here with the whole global batch. Each pair is two samples: the chosen, then the rejected.
        def loss(batch, outputs):
            # This sees one micro-batch, on one rank.
            mean_log_probs = batch.sequence_sum(outputs.log_probs) / batch.lengths
            chosen, rejected = (self.beta * mean_log_probs).view(-1, 2).unbind(1)
            losses = -logsigmoid(chosen - rejected - self.gamma)
            metrics = {"rewards/margins": Mean.of(chosen - rejected), "rewards/accuracies": Mean.of(chosen > rejected)}
            # Dividing by the whole batch's count is what keeps the run the same on any number of processes.
            return Loss(losses.sum() / len(pairs), metrics)

        return context.update(Update(pairs, loss))


class SimPOTrainer(PreferenceTrainer):
    config_class = SimPOConfig

    def create_algorithm(self):
        return SimPO(self.args.beta, self.args.gamma)


if __name__ == "__main__":
    args = SimPOConfig("out/simpo", global_batch_size=32, num_train_epochs=1, learning_rate=1e-4, save_strategy="no")
    trainer = SimPOTrainer(reviews.MODEL, args=args, train_dataset=reviews.pairs())
    reviews.report("before", trainer.model)
    trainer.train()
    reviews.report("after", trainer.model)
    trainer.save_model()
