//! Takes the processes of a job from just launched to proven connected.
