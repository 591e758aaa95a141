"""The only package that imports Airflow. It translates between Airflow and the steps, and decides nothing."""
