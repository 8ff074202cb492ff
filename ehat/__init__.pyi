from .api.compress import compress as compress
from .api.evaluate import evaluate as evaluate
from .api.export import export as export
from .api.predict import predict as predict
from .api.profile import profile as profile
from .api.search import search as search
from .api.sort import sort as sort
from .api.train import train as train
from .compression.settings import Target as Target
from .data.text_blocks import TextBlocks as TextBlocks
from .errors import InputError as InputError, SubnetError as SubnetError
from .latency.settings import TimingOptions as TimingOptions
from .loading.options import Comparison as Comparison, RunOptions as RunOptions
from .models.decoding.settings import GenerationSettings as GenerationSettings
from .models.heads.base import SupernetModel as SupernetModel
from .models.heads.causal_lm import SupernetForCausalLM as SupernetForCausalLM
from .models.heads.classification import (
    SupernetForClassificationAndRegression as SupernetForClassificationAndRegression,
    SupernetForSequenceClassification as SupernetForSequenceClassification,
)
from .models.heads.embedding import SupernetForEmbedding as SupernetForEmbedding
from .models.heads.images import (
    SupernetForImageClassification as SupernetForImageClassification,
    SupernetForImageEmbedding as SupernetForImageEmbedding,
)
from .models.heads.masked_lm import SupernetForMaskedLM as SupernetForMaskedLM
from .models.heads.question_answering import (
    SupernetForQuestionAnswering as SupernetForQuestionAnswering,
)
from .models.heads.seq2seq import SupernetForSeq2SeqLM as SupernetForSeq2SeqLM
from .models.heads.tagging import SupernetForTokenClassification as SupernetForTokenClassification
from .models.heads.translation import SupernetForTranslation as SupernetForTranslation
from .searching.settings import (
    Limits as Limits,
    SearchSettings as SearchSettings,
)
from .spaces import (
    GroupedSpace as GroupedSpace,
    SearchSpace as SearchSpace,
    Subnet as Subnet,
    TranslationSpace as TranslationSpace,
    TranslationSubnet as TranslationSubnet,
    load_subnet as load_subnet,
)
from .training.config import TrainingConfig as TrainingConfig
from .training.train_step import TrainStep as TrainStep
from .training.trainer import Trainer as Trainer

__version__: str
__all__: list[str]
