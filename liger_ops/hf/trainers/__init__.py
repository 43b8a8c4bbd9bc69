"""`patch_trainer`. TRL's own code runs, with a stand-in for the one kernel that it calls.

So each method's loss, masks and metrics stay the trainer's, and we supply values for each token.
"""
