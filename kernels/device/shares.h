// Sharing an expert's rows among its replicas, once every rank's counts are known.
