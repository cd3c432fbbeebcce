from distq.api import Generation as Generation
from distq.api import Model as Model
from distq.api import dry_run as dry_run
from distq.api import load as load
from distq.api import quantize as quantize
from distq.api import verify as verify
from distq.errors import DistqError as DistqError
from distq.errors import UsageError as UsageError
from distq.generate.chunks import Candidate as Candidate
from distq.generate.chunks import Chunk as Chunk
from distq.generate.chunks import Ending as Ending
from distq.generate.chunks import Token as Token

__version__: str
