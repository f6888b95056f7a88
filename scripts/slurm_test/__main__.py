import sys,os,shutil
from . import cluster, machine
machine.enter()
shutil.rmtree(cluster.LOGS, ignore_errors=True); cluster.LOGS.mkdir(parents=True)
cluster.start()
os.system(" ".join(cluster.PLAIN.enter)+" bash")
