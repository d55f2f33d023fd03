#!lua flags=allow-oom
-- Cancels a job, unless it has ended.
-- params: job, reason
--#include dispatch

local job = Job.get(params.job)
if job and not job.state.ended then Life.finish(job, 'cancelled', 'job_cancelled', params.reason) end
commit()
