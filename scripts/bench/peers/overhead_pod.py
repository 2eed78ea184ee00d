from overhead_load import read

from flowrt import Executor


class Read(Executor):
    def process(self, doc):
        read(doc.text, doc.embedding)
