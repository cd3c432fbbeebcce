from distq.api.jobs import dry_run as dry_run
from distq.api.jobs import improve as improve
from distq.api.jobs import quantize as quantize
from distq.api.jobs import quantize_sizes as quantize_sizes
from distq.api.jobs import verify as verify
from distq.api.loading import load as load
from distq.api.loading import load_async as load_async
from distq.api.loading import load_vocabulary as load_vocabulary
from distq.api.model import Generation as Generation
from distq.api.model import Model as Model
from distq.api.model import Vocabulary as Vocabulary
from distq.errors import DistqError as DistqError
from distq.errors import UsageError as UsageError
from distq.generate.chunks import Candidate as Candidate
from distq.generate.chunks import Chunk as Chunk
from distq.generate.chunks import Ending as Ending
from distq.generate.chunks import Token as Token

__version__: str
